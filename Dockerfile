FROM python:3.12.11-slim-bookworm

ENV PYTHONUNBUFFERED=1 OUTLAST_HOME=/var/lib/outlast OUTLAST_WORKSPACE_ROOT=/workspace OUTLAST_HEALTH=0.0.0.0:9464

COPY pyproject.toml README.md /src/
COPY outlast /src/outlast
RUN pip install --no-cache-dir "/src[postgres,s3,web]" && rm -r /src

# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 outlast \
    && install -d -o outlast -g outlast -m 700 /var/lib/outlast /workspace

WORKDIR /app
COPY worker.py ./
COPY workflows workflows
COPY activities activities
COPY examples examples

USER 1000:1000
EXPOSE 9464
HEALTHCHECK --interval=10s --timeout=15s --start-period=30s CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1:9464'); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["python", "worker.py"]
