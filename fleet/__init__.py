"""Handing out assignments, and the pools of workers that play them."""
