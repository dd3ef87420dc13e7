FROM python:3.12.11-slim-bookworm

ENV PYTHONUNBUFFERED=1 OUTLAST_HOME=/var/lib/outlast

COPY pyproject.toml README.md /src/
COPY outlast /src/outlast
RUN pip install --no-cache-dir /src && rm -r /src

# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 outlast \
    && install -d -o outlast -g outlast -m 700 /var/lib/outlast /workspace

WORKDIR /app
COPY worker.py ./
COPY examples examples

USER 1000:1000
CMD ["python", "worker.py"]
