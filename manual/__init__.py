"""The tools that make and check the manual. They are not part of the installed package."""
