"""Each layer's route and the reason for it, from facts alone. See docs/design/architecture.md."""

from inference_patches.plan.facts import Cards, EngineConfig, Heads, Model
from inference_patches.plan.routes import GdnPath, GdnRoutes, Plan, Route

__all__ = ["Cards", "EngineConfig", "GdnPath", "GdnRoutes", "Heads", "Model", "Plan", "Route"]
