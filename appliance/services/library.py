"""Finding models and adding them to the library."""

from appliance.library.library import Library
from appliance.library.refs import MIN_TPS, HubName
from appliance.library.views import CatalogModel, RepoView, ScanView, SearchHit
from appliance.views import JobView


class LibraryService:
    def __init__(self, library: Library) -> None:
        self._library = library

    def catalog(self) -> list[CatalogModel]:
        return self._library.catalog()

    def search(self, text: str, hub: HubName = "huggingface") -> list[SearchHit]:
        """Waits for the hub."""
        return self._library.search(text, hub)

    def quants(self, ref: str, min_tps: float = MIN_TPS, refresh: bool = False) -> RepoView:
        """What is known so far. The first call starts reading the repo."""
        return self._library.quants(ref, min_tps, refresh)

    def pull(self, ref: str, name: str | None = None) -> JobView:
        """Starts a job, or joins the one that is doing the same. The model is listed once the job is done."""
        return self._library.pull(self._library.parse(ref), name)

    def scan(self, folder: str | None = None) -> ScanView:
        """Starts adding the models of the library's folders, or of this one, where they are."""
        return self._library.scan(folder)

    def scanned(self) -> ScanView:
        return self._library.scanned()
