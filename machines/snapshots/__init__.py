"""Snapshots on the host's disk. docs/snapshots.md describes the format."""
