"""Getting a run's results from earlier runs, with `cache=`."""
