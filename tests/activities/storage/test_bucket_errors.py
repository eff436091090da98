"""S3's errors as its documentation lists them, from a local double."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from stretto.activities.storage.buckets import Bucket
from stretto.activities.storage.stores import StoreFailed


@pytest.mark.parametrize(
    "status, code, passing, cause",
    [
        (301, "PermanentRedirect", False, "another region than AWS_REGION"),
        (400, "AuthorizationHeaderMalformed", False, "another region than AWS_REGION"),
        (400, "InvalidBucketName", False, "InvalidBucketName"),
        (403, "AccessDenied", False, "AccessDenied"),
        (404, "NoSuchBucket", False, "NoSuchBucket"),
        (400, "RequestTimeout", True, "RequestTimeout"),
        (503, "SlowDown", True, "SlowDown"),
    ],
)
def test_only_an_outage_is_worth_waiting_for(monkeypatch, status, code, passing, cause):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"<Error><Code>{code}</Code></Error>".encode())

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
            with pytest.raises(StoreFailed, match=cause) as failed:
                Bucket("s3://bucket/folder").read("key")
        finally:
            server.shutdown()
    assert failed.value.passing == passing
