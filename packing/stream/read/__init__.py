"""Reading the sources: the sample, the shuffle and the mixture, from files to blocks of rows."""
