#!/usr/bin/env bash
# The host's moebox command, run from a release of an install. It starts, stops and removes the appliance
# itself, and runs any other command in a container that has the daemon's user, folders and cards.
set -euo pipefail
SOURCE=${BASH_SOURCE[0]%/compose/*}
STATE=${SOURCE%/*}
NAME=${STATE##*/}

source "$SOURCE/compose/parts/all.sh"

host_commands() {
  cat <<TEXT
Under Docker, these take no arguments:
  $NAME up         Start the appliance and the models that were running, and print the address and the admin key.
  $NAME down       Stop the daemon and its workers. They stay stopped after a reboot.
  $NAME uninstall  Remove the containers and this command. Models and all other data are kept.
TEXT
}

up() {
  check_docker
  check_compose
  check_name
  check_port
  check_folders
  settle_release
  load_options "$STATE/current"
  start_release "$STATE/current" || fail "the daemon did not start, for the reason above: mend that, and run $NAME up again"
  announce
}

down() {
  check_docker
  check_name
  stop_appliance
  echo "Moebox is stopped. $NAME up starts it again, with the same models."
}

apply() {
  local argument file='' flags=()
  for argument; do
    if [[ $argument == -* || $file ]]; then flags+=("$argument"); else file=$argument; fi
  done
  if [[ -z $file ]]; then
    run_inside apply "$@"
    return
  fi
  check_docker
  survey_config "$file"
  apply_config "$CONFIG" "${flags[@]}"
}

# Usage: share COMMAND ARGUMENT adds to SHARED what lets a container see the host's file that the argument may name.
share() {
  local path=$2 folder
  [[ $path != --*=* ]] || path=${path#*=}
  [[ -n $path && $path != -* ]] && [[ -e $path || $1 == convert ]] || return 0
  path=$(realpath --canonicalize-missing --no-symlinks -- "$path")
  # The whole folder, for a model's other shards and for a file that is yet to be written.
  folder=$path
  [[ -d $folder ]] || folder=$(dirname "$path")
  in_library "$path" && return
  if [[ $1 == pull ]]; then
    [[ $2 != */* && $2 != *.gguf ]] ||
      fail "the daemon cannot see $path: add its folder with compose/install.sh --models $(printf %q "$folder")"
  elif [[ -d $folder ]] && is_mountable "$folder"; then
    SHARED[$folder]=
  elif [[ -f $path && $path != *:* ]]; then
    SHARED[$path]=
  fi
}

# These only talk to the daemon, and must work too when a lost driver lets no container have the cards.
is_client() { [[ $1 == @(--*|search|quants|pull|pause|resume|scan|ls|start|stop|restart|policy|rm|logs|keys|config|apply|export) ]]; }

run_inside() {
  local argument path flags=(--interactive --network host --volumes-from "$NAME" --workdir "$PWD")
  local -A SHARED=()
  use_engine
  inspect '{{.Id}}' >/dev/null || { check_docker && fail "the daemon's container is gone: run $NAME up"; }
  as_daemon
  if uses_gpu && ! is_client "$1"; then flags+=(--gpus all); fi
  [[ ! -t 0 || ! -t 1 ]] || flags+=(--tty)
  for argument in "${@:2}"; do share "$1" "$argument"; done
  for path in "${!SHARED[@]}"; do flags+=(--volume "$path:$path"); done
  MOEBOX_CONTAINER=$NAME MOEBOX_LIBRARY=$(IFS=: && echo "${MODELS[*]}") \
    with_hub docker run "${AS_DAEMON[@]}" "${flags[@]}" --group-add "$(socket_group)" --cap-add SYS_NICE \
    "${PASSED[@]/#/--env=}" "${OPTION[image-id]}" "$@"
}

PASSED=(MOEBOX_CONTAINER MOEBOX_LIBRARY MOEBOX_URL MOEBOX_API_KEY TERM NO_COLOR HF_ENDPOINT "${TOKENS[@]}" {HTTP,HTTPS,NO}_PROXY)

load_options "$STATE/current"
[[ ${1:-} == @(up|uninstall) ]] || ! is_unsettled ||
  warn "an install or upgrade has not ended: unless the installer is still running, $NAME up finishes or undoes it"
case ${1:---help} in
  up | down | uninstall)
    [[ ${2:-} != -h && ${2:-} != --help ]] || { host_commands && exit; }
    (($# == 1)) || fail "$NAME $1 takes no arguments under Docker: change options by running compose/install.sh again, and apply a config file with $NAME apply FILE"
    lock_state
    "$1"
    ;;
  apply) apply "${@:2}" ;;
  -h | --help) run_inside --help && echo && host_commands ;;
  *) run_inside "$@" ;;
esac
