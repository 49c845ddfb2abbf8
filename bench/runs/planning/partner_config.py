"""Resolves `--partner`: the model that simulates the user in self-play, and its settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.errors import BenchError
from bench.fingerprint import compute_digest
from bench.registry import Registry
from bench.runs.planning.variants import VariantRequest
from bench.runs.storage.record import Partner
from bench.settings import MEMORY_SETTINGS
from bench.tasks import REPLY, Task

PARTNER_PREFIX = "partner."


def resolve_partner(
    registry: Registry, name: str | None, overrides: Mapping[str, Any], profile: str, tasks: Sequence[Task]
) -> tuple[Partner | None, dict[str, Any]]:
    """Return the partner `name` (None if `name` is None), and the `overrides` that do not apply to the partner."""
    partner_overrides = {
        key.removeprefix(PARTNER_PREFIX): value for key, value in overrides.items() if key.startswith(PARTNER_PREFIX)
    }
    if name is None:
        if partner_overrides and "partner" not in registry.entries:
            raise BenchError(
                f"'{PARTNER_PREFIX}{next(iter(partner_overrides))}' is a setting of the self-play partner. "
                "Name one with --partner."
            )
        return None, dict(overrides)
    if not any(task.is_interactive for task in tasks):
        raise BenchError(f"--partner {name} applies only to self-play. Add --tasks self-play.")
    entry = registry.get_entry(name)
    if entry.is_plugin or not ((model_class := entry.load_class()).costly and REPLY.name in model_class.tasks):
        raise BenchError(f"{entry.name} cannot be the partner. Set --partner to a built-in prompted language model.")
    try:
        (request := VariantRequest(model_class, profile, changes=partner_overrides)).validate_settings()
    except BenchError as error:
        raise BenchError(str(error).replace(f" {entry.name}.", f" {PARTNER_PREFIX}")) from None
    settings = request.build_settings(partner_overrides).model_dump(mode="json")
    digest = compute_digest({key: value for key, value in settings.items() if key not in MEMORY_SETTINGS})
    partner = Partner(name=f"{entry.name}-{digest[:8]}", model=entry.name, settings=settings)
    return partner, {key: value for key, value in overrides.items() if not key.startswith(PARTNER_PREFIX)}
