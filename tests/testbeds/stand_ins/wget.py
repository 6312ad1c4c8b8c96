#!/usr/bin/python3
"""Fails unless the last argument, a URL, answers with success."""

import sys
from urllib.request import urlopen

urlopen(sys.argv[-1])
