"""The routes that find models, on the hubs and in folders."""

from flask import Response
from flask_openapi.blueprint import APIBlueprint
from pydantic import BaseModel, ConfigDict, Field, RootModel

from appliance.library.refs import MAX_REF_CHARS, MIN_TPS, HubName
from appliance.library.views import CatalogModel, RepoView, ScanView, SearchHit
from appliance.services import Services
from appliance.web.control.conventions import answer, subject


class SearchQuery(BaseModel):
    q: str = Field(max_length=MAX_REF_CHARS, description="Words of the model's name.")
    hub: HubName = "huggingface"


class QuantsQuery(BaseModel):
    ref: str = Field(max_length=MAX_REF_CHARS, description="owner/repo, modelscope:owner/repo, or a page's address.")
    min_tps: float = Field(default=MIN_TPS, ge=0, le=1e6, description="The decode speed to recommend for.")
    refresh: bool = Field(default=False, description="Read the repo again.")


class ScanRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    folder: str | None = Field(
        default=None, max_length=MAX_REF_CHARS, description="A full path. By default, the library's own folders."
    )


class Catalog(RootModel[list[CatalogModel]]): ...


class SearchHits(RootModel[list[SearchHit]]): ...


def routes(services: Services) -> APIBlueprint:
    api = subject("library")

    @api.get("/catalog", responses={200: Catalog})
    def list_catalog() -> Response:
        """The models that Moebox offers to pull, ranked for this machine."""
        return answer(services.library.catalog())

    @api.get("/search", responses={200: SearchHits})
    def search_hub(query: SearchQuery) -> Response:
        """Searches a hub by name."""
        return answer(services.library.search(query.q, query.hub))

    @api.get("/quants", responses={200: RepoView})
    def list_quants(query: QuantsQuery) -> Response:
        """A repo's quants, with the size, fit and speed of each. Ask again while its state is reading."""
        return answer(services.library.quants(query.ref, query.min_tps, query.refresh))

    @api.post("/scan", responses={202: ScanView})
    def start_scan(body: ScanRequest) -> Response:
        """Starts adding the models in a folder, where they are."""
        return answer(services.library.scan(body.folder), 202)

    @api.get("/scan", responses={200: ScanView})
    def get_scan() -> Response:
        """What the scans have found and skipped. Ask again while its state is scanning."""
        return answer(services.library.scanned())

    return api
