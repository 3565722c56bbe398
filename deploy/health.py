#!/opt/epsilo/bin/python -I
"""The images' health check. It asks the console, so with that off it has nothing against them."""

import os
import sys
from http.client import HTTPConnection

if (address := os.environ["EPSILO_CONSOLE"]) != "off":
    console = HTTPConnection(address.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]"))
    try:
        console.request("GET", "/health")
        answer = console.getresponse()
    except OSError as error:
        sys.exit(f"{address}: {error}")
    print(answer.read().decode())
    sys.exit(answer.status != 200)
