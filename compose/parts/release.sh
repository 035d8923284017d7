# shellcheck shell=bash
# A release is a folder with all that starts the appliance: options, compose files and these scripts, but no checkout.
# STATE/next is written and tried, and becomes STATE/current only once it is healthy.
# Marks in STATE/next tell how far that came, should the installer be killed: `switching`, and then `abandoned`.

# Usage: kept KEY prints that option of the current release, if there is one.
kept() { [[ ! -d $STATE/current ]] || sed -n "s/^$1=//p" "$STATE/current/options"; }

# A YAML string that Compose will not expand.
quoted() { printf "'%s'" "$(sed -e "s/'/''/g" -e 's/\$/$$/g' <<<"$1")"; }

# What compose.yaml cannot take from variables.
local_override() {
  local folder group groups=
  # Compose 1 replaces compose.yaml's list and later ones add to it, refusing repeats. So that gets the user's own group.
  for group in $(tr ' ' '\n' <<<"${OPTION[groups]} $(socket_group)" | sort -u); do
    [[ $group == "${OPTION[user]#*:}" ]] || groups+="${groups:+, }'$group'"
  done
  cat <<YAML
services:
  daemon:
    labels: {moebox.installer: $(quoted "$STATE")}
    group_add: [$groups]
    environment: {MOEBOX_LIBRARY: $(IFS=: && quoted "${MODELS[*]}")}
YAML
  ((${#MODELS[@]} == 0)) || echo "    volumes:"
  for folder in "${MODELS[@]}"; do
    echo "      - {type: bind, source: $(quoted "$folder"), target: $(quoted "$folder"), read_only: true}"
  done
}

write_release() {
  rm -rf "$STATE/next"
  (
    umask 077 # the options may hold tokens
    mkdir -p "$STATE/next"
    cp -R "$SOURCE/compose" "$SOURCE/scripts" "$STATE/next"
    local_override >"$STATE/next/compose/local.yaml"
    save_options "$STATE/next"
  )
}

switch_release() {
  local key
  ! is_own_command "$EARLIER_COMMAND" || command_script >"$EARLIER_COMMAND"
  touch "$STATE/next/switching"
  # Half of an upgrade would leave the old release with a store that it cannot read.
  trap 'abandon_release "this was interrupted"' INT TERM HUP
  ! is_upgrade || back_up_store || abandon_release "the store could not be backed up, for the reason above"
  # The next daemon adopts the workers, unless they were started with what it no longer has.
  for key in chosen-flavour data user; do
    [[ $(kept $key) == "${OPTION[$key]}" ]] || stop_appliance
  done
  # The daemon remembers its cards, so as never to do without one unasked. A new flavour is that asking.
  [[ $(kept chosen-flavour) == "${OPTION[chosen-flavour]}" ]] || rm -f "${OPTION[data]}/cards.json"
  start_release "$STATE/next" || abandon_release "the daemon did not start, for the reason above"
  ! is_upgrade || check_models || abandon_release "the new build does not serve, for the reason above"
  trap - INT TERM HUP
  accept_release
}

# Only renames come before the end, so that no folder is ever left half deleted under a name that counts.
accept_release() {
  rm -rf "$STATE/retired"
  [[ ! -d $STATE/current ]] || mv "$STATE/current" "$STATE/retired"
  mv "$STATE/next" "$STATE/current"
  rm -rf "$STATE/retired" "$STATE"/current/{store,switching}
  hold_image
}

# Usage: abandon_release CAUSE
abandon_release() {
  trap '' INT TERM HUP PIPE
  undo_release
  fail "$1. $OUTCOME."
}

# The options of STATE/next are loaded. Sets OUTCOME. It may be cut short at any point, and run again.
undo_release() {
  OUTCOME="Nothing was installed"
  touch "$STATE/next/abandoned"
  if [[ -d $STATE/current ]]; then
    restore_store
    say "Starting the earlier install again"
    load_options "$STATE/current"
    OUTCOME="The earlier install is running again"
    start_release "$STATE/current" && check_models || OUTCOME="The earlier install does not serve either"
  else
    remove_containers
  fi
  rm "$STATE/next/switching"
  rm -rf "$STATE/next"
}

is_unsettled() { [[ -e $STATE/next/switching ]]; }

# Ends what a killed installer began. A new daemon that answers may have been in use since, so it is kept with all that
# was done through it, even if one of its models has failed. A subshell, because it loads other options.
settle_release() (
  is_unsettled || return 0
  say "An earlier run of the installer was cut short"
  load_options "$STATE/next"
  check_docker
  check_compose
  check_name
  check_mounted "${OPTION[data]}"
  if [[ -e $STATE/next/abandoned ]]; then
    say "It was already being undone"
  elif is_upgrade && [[ $(inspect '{{.Image}}') == "$(kept image-id)" ]]; then
    drop_backup # the new daemon never had the store, and the old one may have changed it since
  elif start_release "$STATE/next" && check_models; then
    EARLIER_COMMAND=$(kept bin)/$NAME
    accept_release
    write_command
    say "That run is now finished"
    return
  fi
  undo_release
  warn "that run is now undone. $OUTCOME."
)

COMMAND_MARK="# Written by Moebox's installer."

is_own_command() { grep --quiet --no-messages --line-regexp --fixed-strings "$COMMAND_MARK" "$1"; }

check_command_folder() {
  local command=${OPTION[bin]}/$NAME
  [[ ! -e $command && ! -L $command ]] || is_own_command "$command" ||
    fail "$command exists, and is not the installer's: remove it, or give --bin or --name"
  mkdir -p "${OPTION[bin]}" 2>/dev/null || true
  [[ -d ${OPTION[bin]} && -w ${OPTION[bin]} ]] || fail "cannot write to ${OPTION[bin]}: give another with --bin"
  EARLIER_COMMAND=$(kept bin)/$NAME
}

# An upgrade that was cut short is ended by the scripts that began it: earlier ones may not know all that it takes.
command_script() {
  cat <<SCRIPT
#!/usr/bin/env bash
$COMMAND_MARK
state=$(printf %q "$STATE")
script=\$state/current/compose/moebox.sh
[[ ! -e \$script || ! -e \$state/next/switching ]] || script=\$state/next/compose/moebox.sh
[[ -r \$script ]] && exec bash "\$script" "\$@"
echo "error: \$script cannot be read: run this as the user who installed Moebox, with sudo if that was root" >&2
exit 2
SCRIPT
}

write_command() {
  local command=${OPTION[bin]}/$NAME
  if is_own_command "$EARLIER_COMMAND"; then rm "$EARLIER_COMMAND"; fi
  command_script >"$command"
  chmod 755 "$command"
  [[ $(command -v "$NAME") -ef $command ]] || warn "'$NAME' does not lead to $command: put ${OPTION[bin]} first in PATH"
}

uninstall() {
  check_docker
  check_name
  # The backup is about to go, and may be all that there is of the store.
  [[ ! -e $STATE/next/abandoned ]] || (load_options "$STATE/next" && restore_store)
  remove_containers
  if is_own_command "${OPTION[bin]}/$NAME"; then rm "${OPTION[bin]}/$NAME"; fi
  rm -rf "$STATE"
  echo "Moebox is uninstalled. Models, keys and settings are kept in ${OPTION[data]}."
  echo "To use them again, install with --data $(printf %q "${OPTION[data]}")${MODELS[*]:+$(printf ' --models %q' "${MODELS[@]}")}."
  echo "To free the image's space: docker image rm moebox:installed-$NAME ${OPTION[image]:-moebox:${OPTION[chosen-flavour]}}"
}
