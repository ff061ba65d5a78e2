"""Runs functions of the test modules as process ranks, several to a job."""

import functools

import costep


def _run_all(functions, rank):
    for function in functions:
        function(rank)


def on_ranks(size, threads, *functions):
    """Starting a process costs seconds, so one job runs all the functions."""
    costep.spawn(functools.partial(_run_all, functions), size, threads)
