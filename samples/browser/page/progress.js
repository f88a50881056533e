// Keeps the state and the curve in IndexedDB, under the name of the run that they belong to.
const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

export async function openProgress(runId) {
  const opening = indexedDB.open("onnx-resume");
  opening.onupgradeneeded = () => opening.result.createObjectStore("progress");
  const database = await done(opening);
  const store = (mode) => database.transaction("progress", mode).objectStore("progress");
  return {
    load: () => done(store("readonly").get(runId)),
    save: (progress) => done(store("readwrite").put(progress, runId).transaction),
    forget: () => done(store("readwrite").delete(runId).transaction),
  };
}
