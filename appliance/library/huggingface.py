"""Lists a repo on Hugging Face, or on the mirror that HF_ENDPOINT names."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub as hub

from appliance.library.download import RemoteFile, Retries, Transient, raise_if_transient, stall_seconds
from appliance.library.job import Job
from engine.errors import MoeboxError

DEFAULT_ENDPOINT = "https://huggingface.co"


@dataclass(frozen=True)
class Listing:
    repo: str
    revision: str  # a commit, so that the files cannot change while they are fetched
    files: Mapping[str, RemoteFile]


def list_repo(repo: str, job: Job) -> Listing:
    retries = Retries(f"the list of {repo}'s files from {urlsplit(_endpoint()).hostname}", job)
    while True:
        try:
            return _list(repo)
        except Transient as failure:
            retries.wait_after(failure)


def _list(repo: str) -> Listing:
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    _prepare_session()
    token = hub.get_token()
    if token and not (token.isascii() and token.isprintable()):  # the HTTP library's error would quote it
        raise MoeboxError("the Hugging Face token cannot travel in an HTTP header", "check HF_TOKEN")
    refusal = functools.partial(_refusal, repo, bool(token))
    api = hub.HfApi(endpoint=_endpoint(), token=token or False)
    try:
        revision = api.model_info(repo, timeout=stall_seconds()).sha or ""
        if not re.fullmatch("[0-9a-f]{40,64}", revision):
            raise ValueError("the hub names no commit")
        entries = list(api.list_repo_tree(repo, revision=revision, recursive=True))
    except HfHubHTTPError as error:
        raise_if_transient(error.response.status_code, error.response.headers)
        raise refusal(error.response.status_code, error.response.headers) from error
    except HFValidationError as error:
        raise MoeboxError(f"{repo} cannot be the name of a repo", "copy it from the model's page") from error
    except Exception as error:  # which HTTP library is behind these depends on huggingface_hub's version
        raise Transient(str(error) or type(error).__name__) from error
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    files = {
        entry.path: RemoteFile(
            entry.path,
            entry.size,
            entry.lfs.sha256 if entry.lfs else None,
            hub.hf_hub_url(repo, entry.path, revision=revision, endpoint=api.endpoint),
            headers,
            refusal,
        )
        for entry in entries
        if isinstance(entry, hub.RepoFile)
    }
    return Listing(repo, revision, files)


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or DEFAULT_ENDPOINT).rstrip("/")


def _prepare_session() -> None:
    """Left alone, huggingface_hub waits for ever on a listing, and takes the token wherever its next page is."""
    session = hub.get_session()
    session.timeout = stall_seconds()
    if _keep_token_home not in session.event_hooks["request"]:
        session.event_hooks["request"].append(_keep_token_home)


def _keep_token_home(request: Any) -> None:
    if not str(request.url).lower().startswith(f"{_endpoint().lower()}/"):
        request.headers.pop("Authorization", None)


def _refusal(repo: str, has_token: bool, status: int, headers: Mapping[str, str]) -> MoeboxError:
    give_token = "start the daemon with HF_TOKEN set to an access token"
    accept = f"accept its licence at {DEFAULT_ENDPOINT}/{repo}"
    if headers.get("X-Error-Code") == "GatedRepo":
        if not has_token:
            return MoeboxError(f"{repo} is gated, and there is no token", f"{accept}, and {give_token}")
        if status == 401:
            return MoeboxError(f"{repo} is gated, and the hub rejects the token", f"{give_token} that is valid")
        return MoeboxError(f"{repo} is gated, and the token's account has no access to it", accept)
    return MoeboxError(
        f"the hub does not serve {repo} (HTTP {status})",
        f"check the spelling; for a private repo, {give_token} that can read it",
    )
