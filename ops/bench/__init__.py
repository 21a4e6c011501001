"""The benchmark behind ``python -m ops bench``: our ops beside their peers, on the same data in the same run."""
