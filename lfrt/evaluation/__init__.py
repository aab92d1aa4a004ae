"""Scores and timings of an engine, beside what a user could pick instead."""
