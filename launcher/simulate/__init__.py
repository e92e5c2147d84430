"""`disagg simulate`: the real router and engine cores on a virtual clock, with predicted step and transfer times."""
