"""Bandit policies, estimators and the controller that runs them."""
