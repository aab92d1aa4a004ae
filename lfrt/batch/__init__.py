"""Many light fields: what there is to do, what is done, and the workers that do the rest."""
