// Takes Twilio's Media Streams, plays each caller's cleaned audio back to them, and logs their turns.
//
//   npm install ws
//   QLSTM_URL=ws://127.0.0.1:8000 PORT=8080 node twilio_gateway.cjs
//
// Answer a call with <Connect><Stream url="wss://YOUR-HOST/"/></Connect>. The gateway listens on loopback, so put a
// proxy in front of it that has TLS and checks the header X-Twilio-Signature.

const { WebSocket, WebSocketServer } = require("ws");

const { QLSTM_URL = "ws://127.0.0.1:8000", QLSTM_API_KEY, PORT = 8080 } = process.env;
const AUDIO_URL = `${QLSTM_URL}/v1/audio?filter=dtln&detect=silero-vad&sample_rate=8000&encoding=mulaw`;
const headers = QLSTM_API_KEY ? { Authorization: `Bearer ${QLSTM_API_KEY}` } : {};

const gateway = new WebSocketServer({ host: "127.0.0.1", port: Number(PORT) });
gateway.on("listening", () => console.log(`Listening on port ${gateway.address().port}`));

gateway.on("connection", (twilio) => {
  const call = new WebSocket(AUDIO_URL, { headers, handshakeTimeout: 2000 });
  const early = []; // Audio that came before the call was open
  let streamSid;
  const log = (...words) => console.log(streamSid ?? "-", ...words);

  twilio.on("message", (text) => {
    try {
      const { event, start, media } = JSON.parse(text);
      if (event === "start") streamSid = start.streamSid;
      if (event !== "media" || media.track !== "inbound") return;
      const audio = Buffer.from(media.payload, "base64");
      if (call.readyState === WebSocket.CONNECTING) early.push(audio);
      else call.send(audio);
    } catch (error) {
      log("ignored a message:", error.message);
    }
  });
  call.on("open", () => early.splice(0).forEach((audio) => call.send(audio)));

  call.on("message", (data, isAudio) => {
    if (isAudio) {
      // A voice agent would hand this audio to its recogniser instead.
      return twilio.send(JSON.stringify({ event: "media", streamSid, media: { payload: data.toString("base64") } }));
    }
    const { type, time, error } = JSON.parse(data);
    if (type === "speech_start" || type === "speech_end") log(type, time);
    if (type === "error") log("error:", error);
  });

  // After `stop` Twilio closes its socket. `end` then brings the end of a turn that was still going on.
  twilio.on("close", () => (call.readyState === WebSocket.OPEN ? call.send('{"type": "end"}') : call.terminate()));
  call.on("close", () => twilio.close()); // Twilio then goes on to the verb after <Connect>.
  for (const socket of [twilio, call]) socket.on("error", (error) => log("error:", error.message));
});
