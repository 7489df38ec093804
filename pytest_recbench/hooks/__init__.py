"""Stage 1: what pytest calls. Options, markers, fixtures, and the course of one test."""
