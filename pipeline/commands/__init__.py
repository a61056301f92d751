"""The work behind the commands that are not build stages, such as init, explain and doctor."""
