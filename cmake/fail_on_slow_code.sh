#!/bin/sh
# Runs nvcc, and fails on what ptxas only remarks upon: wgmma that it had to serialise and, if its
# report is on, spilled registers in any kernel that is not marked MaySpill. The kernels are not
# tuned for Blackwell, where a few spill some bytes.
report=$("$@" 2>&1) || {
  printf '%s\n' "$report" >&2
  exit 1
}
printf '%s\n' "$report" | awk -v tuned=1 '
  /Compiling entry function/ { tuned = $NF !~ /sm_1[0-9][0-9]/ }
  /Function properties for/ { kernel = $NF }
  /Potential Performance Loss/ { print; failed = serialised = 1 }
  / [1-9][0-9]* bytes spill stores/ && tuned && kernel !~ /MaySpill/ { print kernel ":" $0; failed = 1 }
  END {
    if (serialised) print "These kernels would be slow. attentile is tested with nvcc 12.9 and 13.0."
    exit failed
  }' >&2
