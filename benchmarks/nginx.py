"""nginx on the loopback address, as a server that delays each request and takes little CPU time itself."""

import contextlib
import getpass
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

_SECONDS_TO_START = 1

# nginx has no module for delays. But it delays a refused login by a timer, and may then serve the file anyway.
_CONFIG = """
user {user}; daemon off; master_process off; pid nginx.pid;
events {{ worker_connections 1000; }}
http {{
  access_log off; error_log stderr crit; sendfile on; tcp_nopush on; keepalive_requests 1000000;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  server {{
    listen 127.0.0.1:{port} backlog=1000;
    root "{root}";
    location = /_status {{ stub_status; }}
    location / {{ auth_basic delay; auth_basic_user_file /dev/null; auth_delay {delay}ms; error_page 401 = @files; }}
    location @files {{ autoindex on; }}
  }}
}}
"""


@contextlib.contextmanager
def serving(root: Path, delay_seconds: float) -> Iterator[str]:
    """Yield the URL of the folder."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = _CONFIG.format(user=getpass.getuser(), port=port, root=root, delay=round(1000 * delay_seconds))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(config)
        with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as server:
            try:
                time.sleep(_SECONDS_TO_START)
                if server.poll() is not None:
                    raise SystemExit("nginx did not start.")
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()


def totals(url: str) -> dict[str, int]:
    """It counts no bytes."""
    with urllib.request.urlopen(f"{url}/_status") as reply:
        _, _, requests = reply.read().splitlines()[2].split()
    return {"requests": int(requests), "bytes": 0}
