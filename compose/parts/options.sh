# shellcheck shell=bash
# The installer's options: those of the command line, over those that were kept, over the defaults.

# Beside the options, OPTION holds what the installer has worked out, so that a release needs nothing else to start.
declare -A OPTION=([listen]=127.0.0.1 [port]=8470 [flavour]=auto [base-image]=debian:bookworm-slim)
declare -A GIVEN=() # the options of this command line
MODELS=()
TOKENS=(HF_TOKEN MODELSCOPE_API_TOKEN)

usage() {
  cat <<'TEXT'
Usage: compose/install.sh [OPTION...]

Installs Moebox under Docker. Run again, it keeps its options and all data. An empty value clears an option.

  --config FILE          Apply this config file: settings, keys and models. The daemon keeps what it says.
  --data DIR             Where downloads, keys and settings go: choose a large disk.
  --models DIR           Add a folder of models that you have. It is mounted read-only. May be repeated.
  --forget-models DIR    Stop mounting that folder.
  --lan, --no-lan        Listen on every address, or on loopback only (the default).
  --port N               Default: 8470.
  --flavour F            cpu, cuda12, cuda13, or auto (the default): by the cards and the driver.
  --name NAME            Of the install, its container and its command. Default: moebox.
  --bin DIR              Where the command goes. Default: ~/.local/bin, or /usr/local/bin for root.

  --image IMAGE          Use an image that is already loaded. Nothing is built or downloaded.
  --base-image IMAGE     Debian 12, Ubuntu 24.04, or later. Default: debian:bookworm-slim.
  --apt-mirror URL       A mirror of the base image's packages.
  --pip-index URL        A mirror of Python's packages. At first: PIP_INDEX_URL.
  --torch-index URL      An index of torch's builds for the flavour. At first: MOEBOX_TORCH_INDEX.
  --hub-mirror URL       A mirror of Hugging Face. At first: HF_ENDPOINT.
  --proxy URL            For the build and for downloads. At first: HTTPS_PROXY.
  --no-proxy HOSTS       Hosts to reach without it, with commas between. At first: NO_PROXY.

  --build-only           Build the image, and install nothing.
  --uninstall            Remove the containers and the command. Models and all other data are kept.
TEXT
}

# Sets NAME, STATE (the install's own folder), ACTION, CONFIG, OPTION, GIVEN and MODELS.
read_options() {
  local given=() flag value index
  NAME=moebox ACTION=install CONFIG=
  while (($#)); do
    flag=${1%%=*}
    case $1 in
      -h | --help) usage && exit ;;
      --build-only | --uninstall) ACTION=${1#--} ;;
      --lan) given+=(listen 0.0.0.0) ;;
      --no-lan) given+=(listen 127.0.0.1) ;;
      *)
        [[ $flag == --?* && $(usage) == *$'\n  '"$flag "[A-Z]* ]] ||
          fail "there is no option '$(public "$1")': --help lists them"
        if [[ $1 == *=* ]]; then
          value=${1#*=}
        else
          [[ $# -gt 1 && $2 != --* ]] || fail "$flag needs a value: --help describes it"
          value=$2
          shift
        fi
        case $flag in
          --name) NAME=$value ;;
          --config) CONFIG=${value/#\~\//$HOME/} ;;
          *) given+=("${flag#--}" "$value") ;;
        esac
        ;;
    esac
    shift
  done
  [[ $NAME =~ ^[a-z][a-z0-9-]{1,39}$ ]] ||
    fail "'$NAME' cannot name an install: use 2 to 40 small letters, digits and dashes, with a letter first"
  [[ -z $CONFIG ]] || check_config_file "$CONFIG"
  STATE=${XDG_CONFIG_HOME:-$HOME/.config}/moebox/$NAME
  [[ $ACTION == build-only ]] || lock_state
  [[ $ACTION != install ]] || settle_release

  set_default_folders
  local -A defaults=()
  for flag in "${!OPTION[@]}"; do defaults[$flag]=${OPTION[$flag]}; done
  if [[ -d $STATE/current ]]; then load_options "$STATE/current"; else take_environment; fi
  for flag in "${TOKENS[@]}"; do
    [[ ! -v $flag ]] || set_option "$flag" "${!flag}"
  done
  for ((index = 0; index < ${#given[@]}; index += 2)); do
    GIVEN[${given[index]}]=
    set_option "${given[index]}" "${given[index + 1]:-${defaults[${given[index]}]:-}}"
  done
}

check_config_file() { [[ -f $1 && -r $1 ]] || fail "cannot read $1: give the path of a config file"; }

set_default_folders() {
  if ((EUID)); then
    # Not the data folder of `make run`, whose store names files by their paths on the host.
    OPTION[data]=${XDG_DATA_HOME:-$HOME/.local/share}/$NAME-docker OPTION[bin]=$HOME/.local/bin
  else
    OPTION[data]=/var/lib/$NAME OPTION[bin]=/usr/local/bin
  fi
}

# Only a first install looks at these, so that a later one does not depend on the shell that it is run from.
take_environment() {
  local pair variable
  for pair in pip-index:PIP_INDEX_URL torch-index:MOEBOX_TORCH_INDEX hub-mirror:HF_ENDPOINT \
    proxy:HTTPS_PROXY proxy:https_proxy no-proxy:NO_PROXY no-proxy:no_proxy; do
    variable=${pair#*:}
    [[ -n ${!variable:-} ]] || continue
    say "Taking --${pair%:*} from $variable"
    set_option "${pair%:*}" "${!variable}"
  done
}

set_option() {
  local key=$1 value=$2
  [[ $value != *[[:cntrl:]]* ]] || fail "the value of $key holds a line break or another control character: remove it"
  case $key in
    data | bin | models | forget-models)
      [[ -n $value ]] || fail "--$key needs a folder: --help describes it"
      # The shell leaves the tilde in --data=~/models.
      [[ $value != \~ && $value != \~/* ]] || value=$HOME${value:1}
      value=$(realpath --canonicalize-missing --no-symlinks -- "$value")
      ;;&
    models) add_models "$value" ;;
    forget-models) forget_models "$value" ;;
    port)
      # Below 1024 takes a privilege that the daemon does not have.
      [[ $value =~ ^[1-9][0-9]{3,4}$ && $value -ge 1024 && $value -le 65535 ]] ||
        fail "'$value' cannot be the port: give a number from 1024 to 65535"
      ;;&
    flavour)
      [[ $value =~ ^(auto|cpu|cuda12|cuda13)$ ]] || fail "there is no flavour '$value': use auto, cpu, cuda12 or cuda13"
      ;;&
    proxy) [[ -z $value || $value == *://* ]] || value=http://$value ;;&
    proxy | *-mirror | *-index)
      [[ -z $value || $value =~ ^https?://[^/[:space:]][^[:space:]]*$ ]] ||
        fail "'$(public "$value")' cannot be --$key: give an address that starts with http:// or https://"
      ;;&
    *) OPTION[$key]=$value ;;
  esac
}

has_models() {
  local folder
  for folder in "${MODELS[@]}"; do [[ $folder != "$1" ]] || return 0; done
  return 1
}

add_models() { has_models "$1" || MODELS+=("$1"); }

forget_models() {
  local folder others=()
  has_models "$1" || fail "$1 is not one of the model folders (${MODELS[*]:-there are none}): check the path"
  for folder in "${MODELS[@]}"; do [[ $folder == "$1" ]] || others+=("$folder"); done
  MODELS=("${others[@]}")
}

# Usage: save_options RELEASE. One KEY=VALUE a line, which is read as data and never run.
save_options() {
  local key folder
  {
    for key in "${!OPTION[@]}"; do printf '%s=%s\n' "$key" "${OPTION[$key]}"; done | sort
    for folder in "${MODELS[@]}"; do printf 'models=%s\n' "$folder"; done
  } >"$1/options"
}

load_options() {
  local line
  OPTION=() MODELS=()
  while IFS= read -r line; do
    if [[ $line == models=* ]]; then MODELS+=("${line#*=}"); else OPTION[${line%%=*}]=${line#*=}; fi
  done <"$1/options"
}

# The lock is on the parent, as the install's own folder comes and goes.
lock_state() {
  (umask 077 && mkdir -p "${STATE%/*}") || fail "cannot make ${STATE%/*}: set XDG_CONFIG_HOME to a folder of your own"
  exec 9<"${STATE%/*}"
  flock --nonblock 9 || fail "another install, start or stop is under way: wait for it to end"
  # An installer that was killed between the two renames of accept_release.
  [[ -d $STATE/current || ! -d $STATE/retired ]] || mv "$STATE/next" "$STATE/current"
}
