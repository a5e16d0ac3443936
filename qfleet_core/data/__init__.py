"""The data that actors, experience buffers and learners exchange. It needs no torch."""
