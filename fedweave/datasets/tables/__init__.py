"""Reads tables of measurements, from CSV and Parquet files, into typed columns."""
