"""Prompts; a response's thinking, steps and answer; and grading."""
