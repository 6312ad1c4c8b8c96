#!/bin/sh
# Stands first on a job's PATH under a launcher's name, and hands its work to launch_in_job.py.

name=${0##*/} here=${0%/*} real=
set -f
IFS=:
for folder in $PATH; do
  if [ -f "$folder/$name" ] && [ -x "$folder/$name" ] && [ ! "$folder" -ef "$here" ]; then
    real=$folder/$name
    break
  fi
done
unset IFS
[ -n "$real" ] || { echo "[gardu] Cannot run '$name': not found." >&2; exit 127; }

case $name in
python*)
  unbuffered=
  [ "${1-}" != -u ] || { unbuffered=-u; shift; }
  case "${1-} ${2-}" in
  "-m accelerate.commands.launch") shift 2; name=accelerate; set -- launch "$@" ;;
  "-m accelerate.commands.accelerate_cli")
    [ "${3-}" = launch ] || exec "$real" $unbuffered "$@"
    shift 2
    name=accelerate
    ;;
  "-m torch.distributed.run") shift 2; name=torchrun ;;
  *) exec "$real" $unbuffered "$@" ;;
  esac
  exec "$real" "$here/../launch_in_job.py" "$name" "$@"
  ;;
accelerate-launch) name=accelerate; set -- launch "$@" ;;
accelerate) [ "${1-}" = launch ] || exec "$real" "$@" ;;
esac

# The Python that the launcher is installed in.
read -r line <"$real"
python=${line#\#!}
case $python in *" "*) python= ;; */python*) ;; *) python= ;; esac
for python in "$python" "${real%/*}/python" python3; do
  [ ! -x "$python" ] || break
done
exec "$python" "$here/../launch_in_job.py" "$name" "$@"
