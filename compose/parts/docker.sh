# shellcheck shell=bash
# Whether this machine's Docker can run the appliance.

# A kept install stays with the engine that it was made on, whatever the shell's Docker context is now.
use_engine() {
  export DOCKER_HOST=unix://${OPTION[socket]}
  unset DOCKER_CONTEXT
}

check_docker() {
  local address facts version system security
  command -v docker >/dev/null ||
    fail "Docker is not installed: install Docker Engine and Compose (on Debian, apt-get install docker.io docker-compose)"
  if [[ -z ${OPTION[socket]:-} ]]; then
    address=${DOCKER_HOST:-$(docker context inspect --format '{{.Endpoints.docker.Host}}')}
    [[ $address == unix:///* ]] ||
      fail "Docker is at $address, but Moebox mounts its folders and its socket: run this on the engine's own machine"
    OPTION[socket]=${address#unix://}
  fi
  use_engine
  [[ ! -e ${OPTION[socket]} || -w ${OPTION[socket]} ]] ||
    fail "you may not use ${OPTION[socket]}: run this with sudo, or join the docker group (which is as good as root)"
  version=$(docker version --format '{{.Server.Version}}' 2>/dev/null) ||
    fail "Docker does not answer at ${OPTION[socket]}: start it with sudo systemctl enable --now docker"
  ((${version%%.*} >= 20)) || fail "Docker is version $version: upgrade it to 20.10 or later"
  facts=$(docker info --format '{{.OperatingSystem}}|{{.SecurityOptions}}')
  IFS='|' read -r system security <<<"$facts"
  [[ $system != *Desktop* ]] || fail "Docker Desktop runs containers in a virtual machine: use Docker Engine"
  [[ $system != "Ubuntu Core"* ]] ||
    fail "Docker's snap cannot start a container that may gain no privileges: install Docker Engine from apt instead"
  [[ $security != *name=rootless* && $security != *name=userns* ]] ||
    fail "this Docker maps users (rootless or userns-remap), so workers could not share the data folder: use a plain engine, or make run"
}

# Sets COMPOSE, and IS_COMPOSE_1.
check_compose() {
  local version said remedy="install Compose 2 (docker-compose-plugin, or on Ubuntu docker-compose-v2)"
  COMPOSE=(docker compose) IS_COMPOSE_1=
  ! docker compose version &>/dev/null || return 0
  COMPOSE=(docker-compose)
  version=$(docker-compose version --short 2>/dev/null) || version=1.0.
  [[ $version != 1.@(?|1?|2[0-8]).* ]] ||
    fail "Docker Compose 1.29 or later is not installed: install docker-compose-plugin (on Debian, docker-compose)"
  [[ $version == 1.* ]] || return 0
  IS_COMPOSE_1=yes
  # It speaks version 1.38 of Docker's API, which an engine may refuse.
  said=$(docker-compose --project-name "$NAME" --file - ps --quiet 2>&1 <<<'services: {daemon: {image: none}}') ||
    fail "Compose $version cannot work with this Docker (${said##*$'\n'}): $remedy"
}

check_gpu_toolkit() {
  [[ $(docker info --format '{{json .Runtimes}}') == *'"nvidia"'* ]] ||
    command -v nvidia-container-runtime-hook nvidia-cdi-hook >/dev/null ||
    fail "the NVIDIA container toolkit is not installed: $(toolkit_remedy)"
}

toolkit_remedy() {
  echo "install nvidia-container-toolkit, then run sudo nvidia-ctk runtime configure --runtime=docker &&" \
    "sudo systemctl restart docker; or give --flavour cpu to use no GPU"
}

# Usage: inspect TEMPLATE prints that of the daemon's container, and fails if there is none.
inspect() { docker container inspect --format "$1" "$NAME" 2>/dev/null; }

# Compose would replace another's container of the same project without a word.
check_name() {
  local owner
  owner=$(inspect '{{index .Config.Labels "moebox.installer"}}') || return 0
  [[ $owner == "$STATE" ]] ||
    fail "a container named $NAME exists, and is not this install's${owner:+ (it belongs to $owner)}: give another --name, or remove it"
}
