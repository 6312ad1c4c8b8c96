# The functions that strict.py inserts calls to. For bash, dash and BusyBox alike.
# Its reader first sets $_gardu_files, the start of the names of their scratch files.

_gardu_line= _gardu_jobs= _gardu_has_left=

# A subshell has its parent's $$, and only bash has $BASHPID.
_gardu_find_pid() {
  _gardu_pid=${BASHPID-}
  [ -n "$_gardu_pid" ] || IFS=' ' read -r _gardu_pid _gardu_rest </proc/self/stat
}

_gardu_note() {
  echo "$1 ${2-}" >|"$_gardu_files-line" || :
}

# The script has reached line $1. A loop that only waits writes nothing, so it still looks hung.
_gardu_at() {
  set -- "$1" $?
  [ "$1" = "$_gardu_line" ] || _gardu_note "$1"
  _gardu_line=$1 _gardu_caller=$1 _gardu_has_left=
  return "$2"
}

# The same inside a function, which may be running in the background or in an exit handler.
_gardu_in() {
  set -- "$1" $?
  _gardu_find_pid
  if [ "$_gardu_pid" = $$ ] && [ -z "$_gardu_has_left" ] && [ "$1" != "$_gardu_line" ]; then
    _gardu_note "$1" "${_gardu_caller-}"
    _gardu_line=$1
  fi
  return "$2"
}

# An exit handler runs after the failure, so the functions that it calls are not to blame.
_gardu_leaving() {
  set -- $?
  _gardu_has_left=1
  return "$1"
}

# A handler of SIGTERM saves what it can, though the programs that it waits for were killed.
_gardu_stopping() {
  set -- $?
  set +e
  return "$1"
}

_gardu_again() {
  return $?
}

# In the subshell around a pipeline's writer. To die of SIGPIPE is no failure: its reader was done.
_gardu_writer() {
  _gardu_own_pipe=${_gardu_pipe_file-}
  [ -z "${BASH-}" ] || trap - ERR
  trap '{ _gardu_written $?; } 2>/dev/null' EXIT
}

if (set -o pipefail) 2>/dev/null; then
  _gardu_pipe() { :; }
  _gardu_piped() { return $?; }
  _gardu_written() { [ "$1" != 141 ] || exit 0; }
else
  # Older dash has no pipefail, so writers leave their status in a file. An option that does
  # nothing in a script, shown in $- as I, stands for pipefail when the script sets or unsets it.
  _gardu_pipefail=ignoreeof
  _gardu_pipe() {
    _gardu_find_pid
    _gardu_pipe_file=$_gardu_files-pipe-$_gardu_pid
    [ ! -s "$_gardu_pipe_file" ] || : >|"$_gardu_pipe_file"
  }
  _gardu_piped() {
    set -- $?
    case $1$- in 0*I*) [ ! -s "$_gardu_pipe_file" ] || {
      read -r _gardu_status <"$_gardu_pipe_file"
      return "$_gardu_status"
    } ;; esac
    return "$1"
  }
  _gardu_written() {
    case $1 in 0 | 141) ;; *) echo "$1" >|"$_gardu_own_pipe" ;; esac
  }
fi

# Line $1 has just started a job. Each is kept as SHELL:JOB:LINE, since subshells inherit the list.
_gardu_job() {
  _gardu_find_pid
  _gardu_jobs="$_gardu_jobs $_gardu_pid:$!:$1"
}

# The shell's own `wait` forgets the failure of every job but the last that it is given.
# Signal handlers run inside it, so it turns tracing off and leaves their standard error alone.
wait() {
  { local _gardu_options=$- _gardu_result=0; set +x; } 2>/dev/null
  _gardu_wait "$@" || _gardu_result=$?
  { case $_gardu_options in *x*) set -x ;; esac; return "$_gardu_result"; } 2>/dev/null
}

_gardu_wait() {
  local IFS=' ' _gardu_entry _gardu_child _gardu_status _gardu_first=0 _gardu_wanted="$*"
  case " $* " in *" -"*)
    _gardu_status=0
    command wait "$@" || _gardu_status=$?
    # Outside a script's file, `wait -n` of bash 5.2 does not see jobs that have already ended.
    [ "$* $_gardu_status" = "-n 127" ] && [ -n "$_gardu_jobs" ] || return "$_gardu_status"
    set --
    _gardu_wanted=
    ;;
  esac
  _gardu_find_pid
  [ $# != 0 ] || for _gardu_entry in $_gardu_jobs; do
    _gardu_child=${_gardu_entry#*:}
    [ "${_gardu_entry%%:*}" != "$_gardu_pid" ] || set -- "$@" "${_gardu_child%:*}"
  done
  for _gardu_child in "$@"; do
    _gardu_status=0
    command wait "$_gardu_child" 2>|"$_gardu_files-wait" || _gardu_status=$?
    _gardu_forget "$_gardu_child"
    # A plain `wait` passes over a job that `kill` ended, and over one that is no longer known.
    [ -n "$_gardu_wanted" ] || case $_gardu_status in
    143) continue ;;
    127) [ ! -s "$_gardu_files-wait" ] || continue ;;
    esac
    [ "$_gardu_first" = 0 ] && [ "$_gardu_status" != 0 ] || continue
    _gardu_first=$_gardu_status _gardu_line=
    [ "$_gardu_pid$_gardu_has_left" != $$ ] || [ -z "$_gardu_started_at" ] ||
      _gardu_note "$_gardu_started_at"
  done
  [ -n "$_gardu_wanted" ] || command wait || :
  return "$_gardu_first"
}

# A job that the script ends on purpose may exit as it likes.
kill() {
  { _gardu_killing "$@"; } 2>/dev/null
  command kill "$@"
}

_gardu_killing() {
  local IFS=' ' _gardu_child
  case ${1-} in [0-9]* | -- | -2 | -9 | -15 | -*INT | -*KILL | -*TERM)
    for _gardu_child in "$@"; do _gardu_forget "$_gardu_child"; done
    ;;
  esac
}

# Takes job $1 off the list, and puts its line in $_gardu_started_at.
_gardu_forget() {
  local _gardu_entry _gardu_others=
  _gardu_started_at=
  for _gardu_entry in $_gardu_jobs; do
    case $_gardu_entry in
    *":$1:"*) _gardu_started_at=${_gardu_entry##*:} ;;
    *) _gardu_others="$_gardu_others $_gardu_entry" ;;
    esac
  done
  _gardu_jobs=$_gardu_others
}

# In `eval`, since BusyBox cannot even read a function of this name.
command -v source >/dev/null || eval 'source() { if [ -f "./$1" ]; then . "./$1"; else . "$1"; fi; }'

# pip may put a program in front of one whose place bash has remembered.
[ -z "${BASH-}" ] || set +h

set -e -o "${_gardu_pipefail-pipefail}"
