#!/bin/sh
# Runs nvcc with ptxas's report on, and fails on what ptxas only remarks upon: wgmma that it had to
# serialise, and spilled registers in any kernel that is not marked MaySpill.
report=$("$@" 2>&1) || {
  printf '%s\n' "$report" >&2
  exit 1
}
printf '%s\n' "$report" | awk '
  /Function properties for/ { kernel = $NF }
  /Potential Performance Loss/ { print; failed = 1 }
  / [1-9][0-9]* bytes spill stores/ && kernel !~ /MaySpill/ { print kernel ":" $0; failed = 1 }
  END { exit failed }' >&2
