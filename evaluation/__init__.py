"""Rates, checks, reports, judges and releases."""
