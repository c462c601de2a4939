"""Checks that training works on one GPU. scripts/gpu_check.sh runs it, and docs/doctor.md describes it."""
