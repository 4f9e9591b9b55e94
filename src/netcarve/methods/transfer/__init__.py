"""The method for trained networks: it cuts one to the limits, repairs the cut, and distils the original into it."""
