# shellcheck shell=bash
# What a change of image needs in order to be undone. A new daemon may migrate the store past what the old one reads.

KEPT_FILES=(moebox.db moebox.db-journal settings.json config.json)
SERVING=()

is_upgrade() { [[ -d $STATE/current && $(kept image-id) != "${OPTION[image-id]}" ]]; }

# Prints each model's name and state. It fails if the daemon's control API does not answer.
model_states() { docker exec "$NAME" moebox ls 2>/dev/null | awk 'NR > 1 { print $1, $2 }'; }

# The daemon is stopped, so that the copy is whole and misses nothing. Its workers keep their models.
back_up_store() {
  local file draft=$STATE/next/store.new
  # Another data folder has other models.
  [[ $(kept data) != "${OPTION[data]}" ]] || mapfile -t SERVING < <(model_states | sed -n 's/ ready$//p')
  say "Backing up the store"
  ! inspect '{{.Id}}' >/dev/null || docker stop "$NAME" >/dev/null || return
  mkdir --mode 700 "$draft" || return
  for file in "${KEPT_FILES[@]}"; do
    [[ ! -e ${OPTION[data]}/$file ]] || cp --archive -- "${OPTION[data]}/$file" "$draft" || return
  done
  find "$draft" -exec sync {} + && mv "$draft" "$STATE/next/store"
}

drop_backup() { [[ ! -d $STATE/next/store ]] || mv "$STATE/next/store" "$STATE/next/store.dropped"; }

# A daemon that answers its health check may still be unable to serve. A load has its own limit, on lack of progress.
check_models() {
  local states name is_loading=yes
  while [[ $is_loading ]]; do
    is_loading=
    states=$(model_states) || { echo "The daemon cannot list its models." >&2 && return 1; }
    for name in "${SERVING[@]}"; do
      case $(awk -v name="$name" '$1 "" == name { print $2 }' <<<"$states") in
        loading | stopping) is_loading=yes ;;
        failed | '')
          docker logs --tail 20 "$NAME" >&2
          echo "$name was serving, and this daemon does not run it." >&2
          return 1
          ;;
      esac
    done
    [[ -z $is_loading ]] || sleep 2
  done
}

# The copy still has the keys that were revoked through the new daemon, and an earlier one may not read their list.
# This runs in the earlier image, as the new one may be broken.
revoke_again() {
  [[ -s ${OPTION[data]}/revoked ]] || return 0
  as_daemon
  docker run --interactive "${AS_DAEMON[@]}" --network none --volume "${OPTION[data]}:/var/lib/moebox" \
    --workdir /var/lib/moebox --entrypoint python "$(kept image-id)" - <<'PYTHON'
import sqlite3

with sqlite3.connect("moebox.db") as store, open("revoked") as revoked:
    store.execute("PRAGMA journal_mode = PERSIST")  # which keeps the room that is held for a full disk
    store.executemany("DELETE FROM keys WHERE digest = ?", [(digest,) for digest in revoked.read().split()])
PYTHON
}

# The workers of the new image go too, or the old daemon would adopt them.
restore_store() {
  local file worker
  [[ -d $STATE/next/store ]] || return 0
  say "Putting the store back"
  ! inspect '{{.Id}}' >/dev/null || docker stop "$NAME" >/dev/null
  for worker in $(docker ps --all --quiet --filter "label=moebox.daemon=$NAME"); do
    [[ $(docker container inspect --format '{{.Image}}' "$worker") != "${OPTION[image-id]}" ]] ||
      docker rm --force "$worker" >/dev/null
  done
  for file in "${KEPT_FILES[@]}"; do rm -f -- "${OPTION[data]}/$file"; done
  find "$STATE/next/store" -mindepth 1 -exec cp --archive --target-directory "${OPTION[data]}" -- {} + ||
    fail "the store could not be put back: make room in ${OPTION[data]} for the files in $STATE/next/store, and run $NAME up"
  revoke_again || fail "the keys that were revoked meanwhile are still in the store: mend the above, and run $NAME up"
  sync --file-system -- "${OPTION[data]}"
  drop_backup # or a second try would undo what the old daemon does from here on
}
