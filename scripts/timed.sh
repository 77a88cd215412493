#!/usr/bin/env bash
# Usage: timed.sh FILE NAME COMMAND...
# Runs the command, and appends the name and its elapsed, user and system seconds to the file.
file=$1
TIMEFORMAT="$2 %R %U %S"
shift 2
{ time "$@" 2>&3 3>&-; } 3>&2 2>> "$file"
