"""An actor for each key, which sleeps when it has nothing to do."""
