"""Checking signatures, chains, tables and data quality."""
