"""Transfer schedules as data, and their cost on a topology."""

from dynamiccl.plans.arms import FAMILIES, GlooArm
from dynamiccl.plans.cost import wire_limit_seconds
from dynamiccl.plans.plan import COLLECTIVES, Plan
from dynamiccl.plans.planner import Planner
from dynamiccl.plans.stock import STOCK

__all__ = ["COLLECTIVES", "FAMILIES", "STOCK", "GlooArm", "Plan", "Planner", "wire_limit_seconds"]
