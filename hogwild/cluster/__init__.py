"""Several hosts: meeting under torchrun, sharing out the data, and exchanging changes to the weights."""
