import http.server
import threading
import time

import cv2
import numpy as np

from siamedge.data.synthetic import SyntheticSequence

BASE_FRAME = SyntheticSequence(1, seed=20).render_frame(0)


class Camera:
    """MJPEG over HTTP on loopback. Each frame encodes its number in its top rows."""

    FRAME_SECONDS = 0.02

    def __init__(self, port=0):
        camera, self.sent_count, self.running, self.stalled = self, 0, True, False
        self.sent_at = {}

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                while camera.running and camera.sent_count < 5000:
                    time.sleep(camera.FRAME_SECONDS)
                    if not camera.stalled:
                        self.wfile.write(camera.encode_next_part())

            def log_message(self, *_):
                pass

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.server.handle_error = lambda *_: None
        self.port = self.server.server_address[1]
        self.address = f"http://admin:hunter2@127.0.0.1:{self.port}/live?token=hunter2"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def encode_next_part(self):
        self.sent_count += 1
        frame = BASE_FRAME.copy()
        frame[:16] = np.repeat([255 * (self.sent_count >> bit & 1) for bit in range(16)], 40)[:, None]
        data = cv2.imencode(".jpg", frame)[1].tobytes()
        self.sent_at[self.sent_count] = time.perf_counter()
        return b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(data), data)

    @staticmethod
    def decode_frame_number(frame):
        return sum(int(frame[8, 40 * bit + 20, 0] > 127) << bit for bit in range(16))

    def close(self):
        self.running = False
        self.server.shutdown()
        self.server.server_close()
