"""Agents and their tools. pydantic-ai talks to the models, and is imported when an agent first runs."""
