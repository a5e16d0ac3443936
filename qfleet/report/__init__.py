"""The HTML report on one run or several."""
