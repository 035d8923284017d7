#!/usr/bin/env bash
# Usage: apt.sh ARGUMENT... runs `apt-get install` in an image, from APT_MIRROR where that is set.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/../.."
source scripts/messages.sh

# The mirror's address may hold a password, so only a copy of the sources gets it.
sources=$(mktemp --directory)
trap 'rm -rf "$sources" /var/lib/apt/lists/*' EXIT
cp --dereference /etc/apt/sources.lis[t] /etc/apt/sources.list.d/*.{list,sources} "$sources"
if [[ -n ${APT_MIRROR:-} ]]; then
  mirror=$(sed -E 's#/$##; s/[\\&#]/\\&/g' <<<"$APT_MIRROR")
  sed -i -E -f - "$sources"/* <<<"s#https?://[^ ]+/(debian|ubuntu)#$mirror/\1#"
fi
apt=(apt-get -qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$sources")

"${apt[@]}" update --error-on=any ||
  fail "the system's packages cannot be reached${APT_MIRROR:+ at $(public "$APT_MIRROR")}: name an http:// apt mirror or a proxy"
DEBIAN_FRONTEND=noninteractive "${apt[@]}" install --no-install-recommends "$@" >/dev/null
apt-get clean
