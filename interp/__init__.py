"""Understanding DyVec vectors: analyses, their plots, and ablation studies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from interp.knockouts import knockout_map
    from interp.lens import logit_lens
    from interp.maps import layer_totals, position_map, search_curves
    from interp.overlaps import overlap
    from interp.plots.interactive import explore_curves, explore_map
    from interp.plots.static import plot_curves, plot_logit_lens, plot_map, plot_overlap, plot_sites
    from interp.sites import SiteComparison, compare_sites, head_spread
    from interp.studies.definition import Study, load_study
    from interp.studies.report import write_report
    from interp.studies.results import StudyResults
    from interp.studies.running import run_study

__all__ = [
    "SiteComparison",
    "Study",
    "StudyResults",
    "compare_sites",
    "explore_curves",
    "explore_map",
    "head_spread",
    "knockout_map",
    "layer_totals",
    "load_study",
    "logit_lens",
    "overlap",
    "plot_curves",
    "plot_logit_lens",
    "plot_map",
    "plot_overlap",
    "plot_sites",
    "position_map",
    "run_study",
    "search_curves",
    "write_report",
]

# Modules are imported on first use, so that asking for help doesn't load torch.
_MODULES = {
    "maps": ["layer_totals", "position_map", "search_curves"],
    "knockouts": ["knockout_map"],
    "lens": ["logit_lens"],
    "overlaps": ["overlap"],
    "sites": ["SiteComparison", "compare_sites", "head_spread"],
    "plots.static": ["plot_curves", "plot_logit_lens", "plot_map", "plot_overlap", "plot_sites"],
    "plots.interactive": ["explore_curves", "explore_map"],
    "studies.definition": ["Study", "load_study"],
    "studies.running": ["run_study"],
    "studies.results": ["StudyResults"],
    "studies.report": ["write_report"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
