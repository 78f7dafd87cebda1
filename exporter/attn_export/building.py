"""From a recipe to a verified model file: plan, convert, verify, and try again after a miss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from attn_export import budget
from attn_export.bundling.draft import Draft
from attn_export.console import Progress
from attn_export.data.cases import cases_of
from attn_export.data.split import Split
from attn_export.diagnostics import Diagnostics, diagnose
from attn_export.formats.converting import convert, write_integer
from attn_export.integer.planning import plan_layer
from attn_export.lowering.sites import AttentionSite, Site, make_plan
from attn_export.original import Original
from attn_export.quantize.statistics import Moments
from attn_export.recipe import Recipe
from attn_runtime.errors import AttnError


@dataclass(frozen=True)
class Builder:
    draft: Draft
    original: Original
    sites: Sequence[Site]
    seen: Mapping[str, Moments]
    split: Split
    progress: Progress

    def add_all(self, recipes: Sequence[Recipe], keep_every: bool) -> None:
        """The first recipe that is kept gives the default file."""
        for recipe in recipes:
            passed = self._add(recipe)
            if recipe.half_arithmetic and (
                doubt := self._doubt(recipe, passed, is_default=recipe is recipes[0])
            ):
                self.split.notes.append(
                    f"fp16 arithmetic is not used, as it was not proved on a Pi 5: {doubt}"
                )
                self.draft.remove(recipe.name)
            elif not keep_every:
                return

    def _doubt(self, recipe: Recipe, passed: bool, is_default: bool) -> str | None:
        if not passed:
            return "it misses the threshold even on this computer."
        if not is_default:
            return None  # `tune` proves it on the device before it is used
        self.progress.say("Verifying on an emulated Pi 5")
        return self.draft.doubt_on_pi5(recipe.name)

    def _add(self, asked: Recipe) -> bool:
        if asked.precision == "integer-only":
            return self._add_integer(asked)
        original, sites, seen, progress = self.original, self.sites, self.seen, self.progress
        first = make_plan(progress.over(sites, f"Planning {asked.name}"), seen, asked)
        tuning = partial(cases_of, self.split.tuning, original, every_graph=False)
        for recipe, plan in budget.attempts(original, sites, seen, asked, first, tuning, progress):
            progress.say("Converting")
            content = convert(self.draft.format, original, sites, plan, recipe)
            progress.say("Verifying")
            if self.draft.add(
                recipe, content, diagnose(original, sites, seen, recipe, plan, self.draft.first_sample)
            ):
                return True
        return False

    def _add_integer(self, recipe: Recipe) -> bool:
        if not self.seen:
            raise AttnError("--integer-only needs more calibration data than this. Give a few dozen samples.")
        (site,) = self.sites
        assert isinstance(site, AttentionSite)
        self.progress.say("Choosing ranges")
        layer = plan_layer(site, self.seen, recipe, self.split.tuning)
        self.progress.say("Verifying")
        return self.draft.add(recipe, write_integer(self.draft.format, self.original, layer), Diagnostics())
