"""Proposes candidates, and shares the budget among tasks."""
