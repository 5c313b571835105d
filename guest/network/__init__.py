"""The guest's side of the network: it has no network card, so every connection is a job."""
