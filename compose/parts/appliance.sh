# shellcheck shell=bash
# Starts and stops the appliance's containers.

START_SECONDS=300
DRAIN_SECONDS=15 # a worker's clients went with its daemon, so it has nothing to finish

socket_group() { stat --dereference --format %g "${OPTION[socket]}"; }

# The daemon is on the host's network, where another's server would answer its health check.
check_port() {
  [[ $(kept port) != "${OPTION[port]}" || $(inspect '{{.State.Status}}') != running ]] || return 0
  if (: <>"/dev/tcp/127.0.0.1/${OPTION[port]}") 2>/dev/null; then
    fail "port ${OPTION[port]} is in use: stop what uses it, or install with another --port"
  fi
}

# Usage: with_hub COMMAND... runs it with the install's hub, tokens and proxy, and no others.
with_hub() (
  local token
  unset HF_ENDPOINT MODELSCOPE_ENDPOINT "${TOKENS[@]}"
  [[ -z ${OPTION[hub-mirror]:-} ]] || export HF_ENDPOINT=${OPTION[hub-mirror]}
  for token in "${TOKENS[@]}"; do [[ -z ${OPTION[$token]:-} ]] || export "$token=${OPTION[$token]}"; done
  with_proxy "$@"
)

# Usage: compose RELEASE ARGUMENT... Every variable that the files read comes from the options, none from the shell.
compose() (
  local folder=$1/compose
  local files=(--file "$folder/compose.yaml" --file "$folder/local.yaml")
  if uses_gpu; then files+=(--file "$folder/gpu.yaml"); fi
  cd "$folder" || return # away from any .env
  export MOEBOX_NAME=$NAME MOEBOX_IMAGE=${OPTION[image-id]} MOEBOX_HOST=${OPTION[listen]} MOEBOX_PORT=${OPTION[port]} \
    MOEBOX_DATA=${OPTION[data]} MOEBOX_USER=${OPTION[user]} MOEBOX_DOCKER_SOCKET=${OPTION[socket]} \
    MOEBOX_DOCKER_GROUP=${OPTION[user]#*:}
  with_hub "${COMPOSE[@]}" --project-name "$NAME" "${files[@]}" "${@:2}"
)

# Usage: remove_outdated RELEASE. To replace a container itself, Compose 1 needs an image's ContainerConfig, which
# current engines no longer report.
remove_outdated() {
  local hash
  hash=$(compose "$1" config --hash daemon) || return
  [[ $hash == "daemon $(inspect '{{index .Config.Labels "com.docker.compose.config-hash"}}')" ]] ||
    compose "$1" rm --stop --force >/dev/null
}

# Usage: start_release RELEASE, whose options are loaded. A daemon that already runs just so is left alone.
start_release() {
  local restarts deadline=$((SECONDS + START_SECONDS))
  say "Starting the daemon"
  [[ -z $IS_COMPOSE_1 ]] || remove_outdated "$1" || return
  compose "$1" up --detach >&2 || return
  restarts=$(inspect '{{.RestartCount}}')
  while ((SECONDS < deadline)); do
    case $(inspect '{{.RestartCount}} {{.State.Status}} {{.State.Health.Status}}') in
      "$restarts running healthy") return 0 ;;
      "$restarts running starting")
        # Docker's own next check may be five seconds away.
        ! docker exec "$NAME" timeout 5 moebox-health &>/dev/null || return 0
        sleep 0.5
        ;;
      *) break ;;
    esac
  done
  docker logs --tail 20 "$NAME" >&2
  return 1
}

# The daemon goes first, or it would start its workers again. The store still says which models are to run.
stop_appliance() {
  local workers
  ! inspect '{{.Id}}' >/dev/null || docker stop "$NAME" >/dev/null
  mapfile -t workers < <(docker ps --all --quiet --filter "label=moebox.daemon=$NAME")
  ((${#workers[@]})) || return 0
  docker stop -t "$DRAIN_SECONDS" "${workers[@]}" >/dev/null
  docker rm --force "${workers[@]}" >/dev/null
}

remove_containers() {
  stop_appliance
  ! inspect '{{.Id}}' >/dev/null || docker rm "$NAME" >/dev/null
}

announce() {
  local port=${OPTION[port]} host=$HOSTNAME ssh_port
  # The address that this user came in by is one that their own computer can reach.
  [[ -z ${SSH_CONNECTION:-} ]] || read -r _ _ host ssh_port <<<"$SSH_CONNECTION"
  echo "Moebox is up (${OPTION[chosen-flavour]})."
  echo "  Console    http://127.0.0.1:$port/"
  if [[ ${OPTION[listen]} == 127.0.0.1 ]]; then
    [[ ${ssh_port:-22} != 22 ]] || ssh_port=
    echo "  From afar  ssh -N -L $port:127.0.0.1:$port ${ssh_port:+-p $ssh_port }${SUDO_USER:-$(id --user --name 2>/dev/null)}@$host"
  else
    [[ $host != *:* ]] || host=$HOSTNAME
    echo "  On the LAN http://$host:$port/ (not encrypted)"
  fi
  echo "  Admin key  $(<"${OPTION[data]}/admin.key")"
  echo "  Data       ${OPTION[data]} ($(df --human-readable --output=avail "${OPTION[data]}" | sed -n '2{s/ //g;p}') free)"
  ((${#MODELS[@]} == 0)) || printf '  Models     %s\n' "${MODELS[@]}"
  echo "  Command    $NAME --help"
}
