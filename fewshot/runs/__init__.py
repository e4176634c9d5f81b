"""Run folders: their files, and the callbacks that write them."""
