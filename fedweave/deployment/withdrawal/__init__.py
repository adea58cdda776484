"""Withdraws a site: finds the runs that learnt from it, and purges what is its alone."""
